"""Constants to paste into kernels of other frameworks, planned within what each accepts."""
