"""`upload FOLDER` copies a dataset to S3. `obstore` or `s3fs` streams it, with that client for ranges."""

import json
import sys

from read_with_shardmill import numpy

from shardmill.storage import Location, remote

URL = "s3://bench/dataset"

if sys.argv[1] == "upload":
    Location(URL).fs.call_s3("create_bucket", Bucket="bench")
    Location(URL).fs.put(sys.argv[2], URL, recursive=True)
    sys.exit()
if sys.argv[1] == "s3fs":
    remote.can_use_obstore = lambda options: False
print(json.dumps(numpy(URL)))
