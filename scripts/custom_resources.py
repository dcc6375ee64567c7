"""Validates the custom resources in configs/kubernetes against their definitions, refusing unknown fields too.

    python scripts/custom_resources.py keda.sh_scaledobjects.yaml leaderworkerset.x-k8s.io_leaderworkersets.yaml

The files are in config/crd/bases of KEDA and of LeaderWorkerSet, or come from `kubectl get crd NAME -o yaml`.
`make test` validates the built-in kinds.
"""

import sys
from pathlib import Path
from typing import Any

import jsonschema
import yaml

MANIFESTS = Path(__file__).resolve().parents[1] / "configs/kubernetes"


def strict(schema: Any) -> Any:
    if isinstance(schema, list):
        return [strict(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return closed | {key: strict(value) for key, value in schema.items()}


def main() -> None:
    schemas = {}
    for path in sys.argv[1:]:
        spec = yaml.safe_load(Path(path).read_text())["spec"]
        for version in spec["versions"]:
            schemas[f"{spec['group']}/{version['name']}", spec["names"]["kind"]] = version["schema"]["openAPIV3Schema"]
    for manifest in sorted(MANIFESTS.glob("*.yaml")):
        for resource in yaml.safe_load_all(manifest.read_text()):
            if "." in resource["apiVersion"]:
                if (kind := (resource["apiVersion"], resource["kind"])) not in schemas:
                    sys.exit(f"{manifest.name} needs the definition of {kind[1]}")
                jsonschema.Draft4Validator(strict(schemas[kind])).validate(resource)
                print(f"{manifest.name}: {kind[1]} is valid")


if __name__ == "__main__":
    main()
