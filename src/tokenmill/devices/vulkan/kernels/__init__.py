"""The kernels. Each is a function that emits one workgroup's code, in the terms of `ir`.

Its `Array` arguments are passed with each dispatch, and the code is specialised to all the others.
A grid is rounded up, so a kernel reads how many rows the step really has.
"""
