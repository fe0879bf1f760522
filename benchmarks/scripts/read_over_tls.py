"""`upload FOLDER` copies a dataset to S3. `shardmill`, `s3fs` or `obstore` streams it, with that client for ranges."""

import json
import os
import sys

from read_with_shardmill import numpy

from shardmill.storage import Location
from shardmill.storage.signed import SignedReader

URL = "s3://bench/dataset"

if sys.argv[1] == "upload":
    Location(URL).fs.call_s3("create_bucket", Bucket="bench")
    Location(URL).fs.put(sys.argv[2], URL, recursive=True)
    sys.exit()
if sys.argv[1] == "s3fs":
    SignedReader.read = lambda self, path, start, end: self._fs.cat_file(path, start=start, end=end)
elif sys.argv[1] == "obstore":
    from obstore.store import S3Store

    store = S3Store("bench", endpoint=os.environ["AWS_ENDPOINT_URL"])
    SignedReader.read = lambda _, path, start, end: store.get_range(path.partition("/")[2], start=start, end=end)
print(json.dumps(numpy(URL)))
