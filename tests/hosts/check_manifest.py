"""Run by the linters' Python: checks the manifest on standard input against the models of Kubernetes' own client.

They refuse unknown fields and wrong types. KubeRay publishes no such models, so the few fields of a RayCluster that lie
outside of Kubernetes' types are restated here, after its ray-operator/apis/ray/v1/raycluster_types.go.
"""

import sys
from typing import Literal

import yaml
from kubernetes.client import models
from pydantic import BaseModel, StrictInt, StrictStr


class HeadGroupSpec(BaseModel, extra="forbid"):
    template: models.V1PodTemplateSpec
    rayStartParams: dict[str, StrictStr]
    headService: models.V1Service | None = None


class WorkerGroupSpec(BaseModel, extra="forbid"):
    template: models.V1PodTemplateSpec
    rayStartParams: dict[str, StrictStr]
    groupName: StrictStr
    replicas: StrictInt
    minReplicas: StrictInt
    maxReplicas: StrictInt


class RayClusterSpec(BaseModel, extra="forbid"):
    headGroupSpec: HeadGroupSpec
    workerGroupSpecs: list[WorkerGroupSpec]


class RayCluster(BaseModel, extra="forbid"):
    apiVersion: Literal["ray.io/v1"]
    kind: Literal["RayCluster"]
    metadata: models.V1ObjectMeta
    spec: RayClusterSpec


if __name__ == "__main__":
    for item in yaml.safe_load_all(sys.stdin):
        model = RayCluster if item["kind"] == "RayCluster" else getattr(models, f"V1{item['kind']}")
        model.model_validate(item)
        print(item["kind"])
