"""A seeded property test of a build's features together.

    cases.py          what a seed draws: a corpus, its splits, its records' shape, a container and options
    seeds.py          which seeds run, and the combinations that they must cover
    vocabulary.py     the tokenizer
    transform.py      the transform, and the function of --score
    containers.py     how a corpus is stored: as a folder, an archive or a shardmill dataset
    oracle.py         what the manual says that a build stores, in plain Python
    trial.py          building a case, and comparing what was stored with the oracle's answer
    test_together.py  the properties

To add an option, give it an entry in `cases.OPTIONS` and a step in `oracle.expect`. If it could go wrong together with
another feature, add that pair to `seeds.COMBINATIONS`.

To run one seed, or a range of them:

    SHARDMILL_SEEDS=17 pytest tests/together
    SHARDMILL_SEEDS=1000-1999 pytest tests/together
"""

import pytest

pytest.register_assert_rewrite("tests.together.trial")
