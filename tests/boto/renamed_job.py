"""python renamed_job.py NAME: reads through a botocore and urllib3 in which NAME is renamed."""

import importlib.machinery
import json
import logging
import marshal
import sys
import types

import safeclient


def rename(code, name):
    constants = (rename(c, name) if isinstance(c, types.CodeType) else c for c in code.co_consts)
    names = (each + "2" if each == name else each for each in code.co_names)
    return code.replace(co_consts=tuple(constants), co_names=tuple(names))


def rename_in_module(code, name):
    return rename(code, name) if name.encode() in marshal.dumps(code) else code


def use_everything(name):
    loader, warnings, outcomes = importlib.machinery.SourceFileLoader, [], []
    get_code = loader.get_code
    loader.get_code = lambda self, module: (
        rename_in_module(get_code(self, module), name)
        if module.startswith(("botocore", "urllib3"))
        else get_code(self, module)
    )
    logging.getLogger("safeclient").addFilter(lambda record: warnings.append(record.getMessage()))
    for read in [
        lambda: safeclient.S3Fetcher(timeout=20).get("s3://bucket/key"),
        lambda: safeclient.S3Fetcher(timeout=20, direct=False).get("s3://bucket/key"),
        lambda: safeclient.client("s3").get_object(Bucket="bucket", Key="key")["Body"].read(),
    ]:
        try:
            outcomes.append(read().decode())
        except safeclient.SafeClientError as error:
            outcomes.append(str(error))
    print(json.dumps({"outcomes": outcomes, "warnings": warnings}), flush=True)


use_everything(sys.argv[1])
