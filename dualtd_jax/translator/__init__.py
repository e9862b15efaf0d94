"""From a JAX function to the source of a loop's body, for the CPU (LLVM) or a GPU (CUDA C).

It knows nothing of learning. `program.py` traces a function, `primitives.py` and `arithmetic.py`
restate each operation on the lazy arrays of `arrays.py`, and their elements are written to a
`code.Code`, whose two languages are `llvm.py` and `cuda.py`.
"""
