"""Which storage account the variables name, and its key or SAS. Nothing here raises."""

import dataclasses
import re
from collections.abc import Mapping

from safeclient._util.variables import first_set

PUBLIC_CLOUD = "core.windows.net"
# The Azure CLI's and adlfs's names, and then mosaicml-streaming's.
_NAMES = "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT", "AZURE_ACCOUNT_NAME"
_KEYS = "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY", "AZURE_ACCOUNT_ACCESS_KEY"
_SAS = "AZURE_STORAGE_SAS_TOKEN"


@dataclasses.dataclass(frozen=True)
class Account:
    name: str
    endpoint: str
    key: str = dataclasses.field(default="", repr=False)
    sas: str = dataclasses.field(default="", repr=False)


def named(name: str, cloud: str = "", scheme: str = "https") -> Account:
    return Account(name, f"{scheme}://{name}.blob.{cloud or PUBLIC_CLOUD}" if name else "")


def account_in(variables: Mapping[str, str]) -> Account:
    text = first_set(variables, "AZURE_STORAGE_CONNECTION_STRING").strip("\"'")
    pairs = (each.partition("=") for each in text.split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    scheme = fields.get("defaultendpointsprotocol", "https").lower()
    endpoint = fields.get("blobendpoint") or first_set(variables, "AZURE_STORAGE_SERVICE_ENDPOINT")
    endpoint, _, query = endpoint.partition("?")
    host = re.match(r"\w+://(\w+)\.(privatelink\.)?blob\.", endpoint)
    name_in_variables = first_set(variables, *_NAMES).lower()
    name = (fields.get("accountname") or (host[1] if host else name_in_variables)).lower()
    key, sas = fields.get("accountkey", ""), fields.get("sharedaccesssignature", "")
    # The variables' key and SAS come second, and only if they are not another account's.
    if not (key or sas) and name_in_variables in {"", name}:
        key, sas = first_set(variables, *_KEYS), query or first_set(variables, _SAS)
    endpoint = endpoint or named(name, fields.get("endpointsuffix", ""), scheme).endpoint
    return Account(name, endpoint.rstrip("/"), key, (sas or query).lstrip("?"))
