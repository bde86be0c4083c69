import os

import pytest
from differential import check
from random_graphs import RandomGraph


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPHKILN_RANDOM_GRAPHS", "150"))))
def test_random_graph_matches_the_interpreter(seed):
    graph = RandomGraph(seed)
    check(graph.parameters, graph.outputs, graph.effects, sizes=[{"n": 2}, {"n": 19}])
