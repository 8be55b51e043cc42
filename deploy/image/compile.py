"""Compiles the kernels of the learner, the worker and the analysis into NUMBA_CACHE_DIR."""

import gc

from stream.analysis import warm
from stream.decide.warm import warm_up as warm_up_decisions
from stream.learn import learner

gc.set_threshold(50_000)  # the compiler makes many objects that stay
learner.warm_up()
warm_up_decisions()
warm.warm_up()
