"""Compiles the kernels of the learner, the worker and the analysis into NUMBA_CACHE_DIR."""

import gc

from stream.analysis import warm
from stream.decide import policy
from stream.learn import learner

gc.set_threshold(50_000)  # the compiler makes many objects that stay
learner.warm_up()
policy.warm_up()
warm.warm_up()
