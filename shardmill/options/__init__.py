"""What a user can ask of a build. Each option is declared once, in the module of its group.

The flag, the field of a job file, Prefect's form and the reference page all follow from that declaration.
"""

from shardmill.options.curate import CurateOptions
from shardmill.options.declare import comma_separated
from shardmill.options.encode import EncodeOptions
from shardmill.options.job import EITHER_TOKENIZER_OR_NONE, GROUPS, SPLIT_NAME, Job
from shardmill.options.messages import make_job, make_options, with_field_names
from shardmill.options.other_jobs import ExportJob, VerifyJob
from shardmill.options.read import ReadOptions, cell_delimiter
from shardmill.options.run import RunOptions
from shardmill.options.write import WriteOptions

__all__ = [
    "EITHER_TOKENIZER_OR_NONE",
    "GROUPS",
    "SPLIT_NAME",
    "CurateOptions",
    "EncodeOptions",
    "ExportJob",
    "Job",
    "ReadOptions",
    "RunOptions",
    "VerifyJob",
    "WriteOptions",
    "cell_delimiter",
    "comma_separated",
    "make_job",
    "make_options",
    "with_field_names",
]
