"""Compiles the kernels of the learner, the worker and the analysis into NUMBA_CACHE_DIR."""

from stream.analysis import warm
from stream.decide import policy
from stream.learn import learner

learner.warm_up()
policy.warm_up()
warm.warm_up()
