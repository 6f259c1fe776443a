"""Refinement rounds a model layer by layer, under the full Hessian of each module's input.

Start with `refiner`. `decoder` builds one layer in transformers, and `passes` runs it. `layer` and
`experts` gather the sums of its modules, and `solver` turns those into quantized weights.
"""
