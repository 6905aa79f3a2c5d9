from autotile.cli import main

main()
