"""Checks deploy/kubernetes.yaml against the schema, and plays a cluster's part for its pods."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from clusters import Site
from lab import BenchError, Process, run_together

MANIFEST = Path(__file__).resolve().parents[1] / "deploy" / "kubernetes.yaml"
TO_JSON = (
    "import json, sys, yaml; json.dump(list(yaml.safe_load_all(open(sys.argv[1]))), sys.stdout)"
)
# A pod's name gets into DNS only after its start.
DNS_DELAY_S = 2


def validate(python: str) -> str:
    """Strictly, so that a misspelt field is an error."""
    program = str(Path(python).with_name("kubernetes-validate"))
    report = run_together([Process([program, "--strict", str(MANIFEST)])])
    # A kind for which it has no schema is only a warning.
    versions = re.findall(r"^INFO .* passed .* against version (\S+)", report, re.MULTILINE)
    if len(versions) != len(re.findall(r"^kind:", MANIFEST.read_text(), re.MULTILINE)):
        raise BenchError(f"not every object was validated:\n{report}")
    return f"{len(versions)} objects fit the schema of Kubernetes {versions[0]}"


def pods(site: Site, python: str, servers: int, token: str) -> list[Process]:
    """Each pod's command and variables on a host of its own, and a stand-in for DNS."""
    # The edit that the manifest asks of its user.
    text = re.sub(r'0("? # servers)$', rf"{servers}\1", MANIFEST.read_text(), flags=re.MULTILINE)
    edited = site.write("kubernetes.yaml", [text])
    objects = json.loads(site.run(Process([python, "-c", TO_JSON, edited])))

    def of_kind(kind: str) -> dict[str, Any]:
        return {o["metadata"]["name"]: o for o in objects if o["kind"] == kind}

    secrets, names = {("byteps", "token"): token}, []
    processes: list[Process] = []
    for name, job in of_kind("Job").items():
        template = job["spec"]["template"]
        (container,) = template["spec"]["containers"]
        for index in range(min(job["spec"]["completions"], job["spec"]["parallelism"])):
            host = len(processes)
            env: dict[str, str] = {}
            for source in container["envFrom"]:
                env |= of_kind("ConfigMap")[source["configMapRef"]["name"]]["data"]
            for variable in container["env"]:
                secret = variable["valueFrom"]["secretKeyRef"]
                env[variable["name"]] = secrets[secret["name"], secret["key"]]
            if job["spec"].get("completionMode") == "Indexed":
                env["JOB_COMPLETION_INDEX"] = str(index)
                subdomain = template["spec"]["subdomain"]
                selector = of_kind("Service")[subdomain]["spec"]["selector"]
                if selector.items() <= template["metadata"]["labels"].items():
                    names.append(f"{site.lab.address(host)} {name}-{index}.{subdomain}")
            processes.append(Process(container["command"], env, host))
    # On a host, /etc/hosts is the lab's own file, which all its hosts share.
    publish = f'sleep {DNS_DELAY_S}; printf "%s\\n" "$@" >>/etc/hosts'
    return [*processes, Process(["sh", "-c", publish, "sh", *names])]
