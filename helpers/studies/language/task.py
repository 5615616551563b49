"""The task `language`: shortest paths, told in English to a pretrained model."""

from helpers import files
from helpers.tasks.catalogue import Task, no_fault
from helpers.tasks.evaluation_sets import two_bare_chains

LANGUAGE = Task(
    "language",
    families=("chains", "twin", "uniform"),
    main_family="chains",
    fault=no_fault,
    nodes=13,
    edges=12,
    heads=12,
    extra_sets=(two_bare_chains,),
    weights_file=files.ADAPTER,
)
