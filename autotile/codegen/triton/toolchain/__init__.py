"""Scripts that run under the toolchain's own Python, which need not have autotile.

Each takes a module's path, and a request as JSON on standard input.

They use internals of triton-ascend 3.2.0 and ascendnpu-ir 1.2.0, which is why the `triton` extra pins both.
"""
