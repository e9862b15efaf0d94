"""A small compiler from JAX functions to kernels, for the CPU (LLVM) or a GPU (CUDA C).

It knows nothing of reinforcement learning. `program.py` traces a function to a jaxpr.
`primitives.py` and `arithmetic.py` implement each JAX primitive on the lazy arrays of `arrays.py`,
and `expansions.py` and `keys.py` write others in terms of those.
Asking for an array's element emits instructions to a `code.Code`, whose two back ends are `llvm.py`
and `cuda.py`.
"""
