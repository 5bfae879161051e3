"""In place of KubeRay and a kubelet: the manifest's pods, each on a host.

What KubeRay adds to a pod follows its ray-operator/controllers/ray/common/pod.go.
"""

import socket

import httpx
import yaml

from .containers import Container, read_image
from .machines import give_to_user, pythonpath
from .network import CHECKOUT, HOME

MANIFEST = CHECKOUT / "configs/kubernetes/kuberay.yaml"


def read_manifest():
    """Its objects, by kind."""
    return {item["kind"]: item for item in yaml.safe_load_all(MANIFEST.read_text())}


class Pod(Container):
    def __init__(self, host, group, head, config_files, secrets):
        """`group` is the head's or a worker group's spec, and `secrets` has each Secret's data by name."""
        self._pod_spec = group["template"]["spec"]
        (self._spec,) = self._pod_spec["containers"]
        environment = self._environment_of(host, secrets) | {
            "KUBERAY_GEN_RAY_START_CMD": self._ray_start(group["rayStartParams"], host, head),
            "RAY_ADDRESS": "127.0.0.1:6379" if host is head else f"{head.address}:6379",
            "RAY_CLOUD_INSTANCE_ID": host.name,
            "RAY_NODE_TYPE_NAME": group.get("groupName", "headgroup"),
            "RAY_USAGE_STATS_KUBERAY_IN_USE": "1",
            "PYTHONPATH": pythonpath(several_nodes=True),
        }
        super().__init__(host, read_image("cuda"), environment)
        self._mount_volumes(config_files)
        self.start(self._spec["command"])

    def volume(self, name):
        return self.host.home / "volumes" / name

    def probes(self):
        """Whether each of the three passes."""
        with self.host.entered():
            return [self._passes(self._spec[f"{kind}Probe"]) for kind in ("startup", "readiness", "liveness")]

    def _passes(self, probe):
        ports = {port["name"]: port["containerPort"] for port in self._spec["ports"]}
        try:
            if action := probe.get("httpGet"):
                url = f"http://{self.host.address}:{ports[action['port']]}{action['path']}"
                return httpx.get(url, trust_env=False).is_success
            socket.create_connection((self.host.address, ports[probe["tcpSocket"]["port"]])).close()
        except (OSError, httpx.TransportError):
            return False
        return True

    def _environment_of(self, host, secrets):
        environment = {}
        for source in self._spec.get("envFrom", []):
            environment |= secrets[source["secretRef"]["name"]]
        for variable in self._spec["env"]:
            match variable.get("valueFrom"):
                case None:
                    value = variable["value"]
                case {"secretKeyRef": {"name": name, "key": key}}:
                    value = secrets[name][key]
                case source:
                    assert source == {"fieldRef": {"fieldPath": "status.podIP"}}
                    value = host.address
            environment[variable["name"]] = value
        return environment

    def _ray_start(self, written, host, head):
        """There is no GPU, so its limit is left out."""
        added = {"num-cpus": self._spec["resources"]["requests"]["cpu"], "metrics-export-port": 8080}
        added |= {"dashboard-agent-listen-port": 52365}
        added |= {"dashboard-host": "0.0.0.0"} if host is head else {"address": f"{head.address}:6379"}
        flags = "".join(f" --{name}={value} " for name, value in sorted((added | written).items()))
        return f"ray start {'--head' if host is head else ''} --block {flags}"

    def _mount_volumes(self, config_files):
        volumes = {volume["name"]: volume for volume in self._pod_spec["volumes"]}
        for mount in self._spec["volumeMounts"]:
            name, path = mount["name"], mount["mountPath"]
            if path == "/tmp":  # the host's is its own already, and may hold the checkout
                continue
            folder = give_to_user(self.volume(name))
            if "configMap" in volumes[name]:
                for file, text in config_files.items():
                    (folder / file).write_text(text)
            self.host.run(f"mount --mkdir --bind {'-r' if mount.get('readOnly') else ''} {HOME}/volumes/{name} {path}")
