"""The data that the stages exchange: kernels going in, plans coming out."""
