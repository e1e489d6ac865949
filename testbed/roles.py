"""A role's rights, as a fault of the scripted S3, for the two rules that no emulator has.

AWS denies a missing key to a role that may not list. GCS lets only a role that may delete an
object replace it, which is the right "replace" here.
"""

ALL_RIGHTS = "get list put replace delete"
_RIGHT_FOR = {"get": "get", "head": "get", "list": "list", "delete": "delete", "abort": "delete"}


def role(server, rights):
    """`rights` are words of `ALL_RIGHTS`."""

    def enforce(request, reply):
        exists = (request.bucket, request.key) in server.objects
        needed = {_RIGHT_FOR.get(request.operation, "put")}
        if needed == {"get"} and not exists:
            needed.add("list")
        if needed == {"put"} and exists and "If-None-Match" not in request.headers:
            needed.add("replace")
        if not needed <= set(rights.split()):
            reply.become_error(403, "AccessDenied")

    return enforce
