"""Ceph's S3 gateway on loopback, over one monitor and one storage daemon that keeps data in memory.

The programs are Debian's, as `unpack-debian` leaves them. The usual dummy keys are those of a user
with no tenant, and `TENANTS` has the keys of two more users, each in a tenant of its own.
"""

import json
import sysconfig
import typing
import uuid

from testbed.environment import ACCESS_KEY, SECRET_KEY, reserve_port
from testbed.servers import TOOLS, Server, new_bucket_name

TENANTS = {name: (f"dummy-{name}-access", f"dummy-{name}-secret") for name in ("red", "blue")}
_ROOT = TOOLS / "ceph"
_PROGRAMS = _ROOT / "usr/bin"
_LIBRARIES = f"lib/{sysconfig.get_config_var('MULTIARCH')}"


def _libraries(name):
    """What the machine had already was not unpacked."""
    unpacked = _ROOT / "usr" / _LIBRARIES / name
    return unpacked if unpacked.exists() else f"/usr/{_LIBRARIES}/{name}"


class Ceph(Server):
    installed_as, needs = "ceph/usr/bin/radosgw", "apt-get"
    variables: typing.ClassVar = {
        "LD_LIBRARY_PATH": f"{_ROOT / _LIBRARIES}:{_libraries('')}:{_libraries('ceph')}"
    }

    def prepare(self):
        monitor = f"v2:127.0.0.1:{reserve_port()}"
        self._configure(monitor)
        cluster_map = self.folder / "osdmap"
        self._run("osdmaptool", "--createsimple", "1", "--clobber", cluster_map)
        self._run(
            "ceph-mon", "-i", "a", "--mkfs", "--public-addrv", monitor, "--osdmap", cluster_map
        )
        self.launch(self._command("ceph-mon", "-f", "-i", "a"))
        (self.folder / "osd").mkdir()
        self._run("ceph-osd", "-i", "0", "--mkfs", "--no-mon-config")
        self.launch(self._command("ceph-osd", "-f", "-i", "0"))
        for tenant, (access, secret) in {"": (ACCESS_KEY, SECRET_KEY), **TENANTS}.items():
            user = ["--uid", f"{tenant}$user" if tenant else "user", "--display-name", "user"]
            keys = ["--access-key", access, "--secret", secret]
            self._run("radosgw-admin", "user", "create", *user, *keys, "--max-buckets", "0")

    def command(self):
        # The gateway asks for an encrypted link to the monitor, and this cluster has no keys.
        unencrypted = ["--auth-client-required=none", "--ms-mon-client-mode=crc"]
        return self._command("radosgw", "-f", "-n", "client.admin", *unencrypted)

    def settings_of(self, tenant):
        access, secret = TENANTS[tenant]
        return self.settings() | {"AWS_ACCESS_KEY_ID": access, "AWS_SECRET_ACCESS_KEY": secret}

    def new_root_of(self, tenant, name=None):
        """A new bucket, which the tenant opens to the user that has no tenant."""
        name, client = name or new_bucket_name(), self.new_client(TENANTS[tenant])
        client.create_bucket(Bucket=name)
        grant = {
            "Effect": "Allow",
            "Principal": {"AWS": ["arn:aws:iam:::user/user"]},
            "Action": "s3:*",
            "Resource": [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [grant]})
        client.put_bucket_policy(Bucket=name, Policy=policy)
        return f"s3://{tenant}:{name}/"

    def _configure(self, monitor):
        # The storage daemon takes no fixed ports. It binds the first free ones from 6800 on.
        options = {
            "fsid": uuid.uuid4(),
            "mon host": monitor,
            "public addr": "127.0.0.1",
            "cluster addr": "127.0.0.1",
            "auth cluster required": "none",
            "auth service required": "none",
            "auth client required": "none",
            "admin socket": '""',
            "run dir": self.folder,
            "crash dir": self.folder,
            "log file": self.folder / "server.log",
            "mon cluster log to file": "false",
            "plugin dir": _libraries("ceph"),
            "erasure code dir": _libraries("ceph/erasure-code"),
            "osd class dir": _libraries("rados-classes"),
            "mon data": self.folder / "mon",
            "mon data avail crit": 0,
            "paxos propose interval": 0.02,  # each new pool would wait for a second, several times
            "paxos min wait": 0.01,
            "osd data": self.folder / "osd",
            "osd objectstore": "memstore",
            "memstore device bytes": 8 * 10**9,
            "osd crush update on start": "false",
            "osd class update on start": "false",
            "osd crush chooseleaf type": 0,
            "osd pool default size": 1,
            "osd pool default pg num": 1,
            "osd pool default pgp num": 1,
            "rgw frontends": f"beast endpoint=127.0.0.1:{self.port} tcp_nodelay=1",
            "rgw thread pool size": 32,
            "rgw override bucket index max shards": 1,
        }
        lines = (f"{name} = {value}\n" for name, value in options.items())
        (self.folder / "ceph.conf").write_text("[global]\n" + "".join(lines))

    def _command(self, program, *arguments):
        return [_PROGRAMS / program, "--conf", self.folder / "ceph.conf", *arguments]

    def _run(self, *command):
        process = self.launch(self._command(*command))
        self.wait_until(lambda: process.poll() == 0)
        self._processes.remove(process)
