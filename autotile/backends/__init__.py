"""The rules of other compilers and frameworks, and the text that each of them takes."""
