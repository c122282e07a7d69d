"""The chart, against Helm, a real API server and Docker. No kubelet runs its pods."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from commands import BIN, ROOT, free_port, summary, until
from containers import assert_exit_zero, started_containers

from hedgerow.engines.grpc.enrolment import enroll

CHART = ROOT / "deploy/helm/hedgerow"
containers = pytest.fixture(started_containers, name="containers")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, ["helm", "kubectl", "kube-apiserver", "etcd", "openssl"])),
        reason="needs Helm, kubectl, Kubernetes's API server, etcd and OpenSSL",
    ),
]


def call(line, **options):
    return subprocess.run(line.split(), capture_output=True, text=True, **options)


def succeeds(line, **options):
    ended = call(line, **options)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.fixture
def cluster(commands, monkeypatch):
    """A namespace that admits only pods of Kubernetes's strictest security standard."""
    store, peers, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
    urls = f"--listen-client-urls http://{store} --advertise-client-urls http://{store}"
    commands.start(*f"etcd --data-dir etcd --unsafe-no-fsync {urls} --listen-peer-urls http://{peers}".split())
    succeeds("openssl genrsa -out accounts.key 2048")
    Path("tokens.csv").write_text("secret,admin,1,system:masters\n")
    server = f"""kube-apiserver --etcd-servers http://{store} --cert-dir certificates --token-auth-file tokens.csv
        --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port.partition(":")[2]}
        --endpoint-reconciler-type none --disable-admission-plugins ServiceAccount --service-account-issuer test
        --service-account-key-file accounts.key --service-account-signing-key-file accounts.key"""
    commands.start(*server.split())
    monkeypatch.setenv("KUBECONFIG", str(Path("kubeconfig").resolve()))
    monkeypatch.setenv("HOME", str(Path.cwd()))
    succeeds(f"kubectl config set-cluster test --server https://{port} --insecure-skip-tls-verify")
    succeeds("kubectl config set-credentials admin --token secret")
    succeeds("kubectl config set-context test --cluster test --user admin")
    succeeds("kubectl config use-context test")
    until(lambda: not call("kubectl label namespace default pod-security.kubernetes.io/enforce=restricted").returncode)


def test_an_api_server_takes_the_chart_its_pods_and_an_upgrade(cluster):
    succeeds(f"helm lint --strict {CHART}")
    enroll(Path("credentials"), 1)
    succeeds("kubectl create secret generic hedgerow-server --from-file=credentials/server")
    succeeds(f"helm install trial {CHART} --set server.schema=text,clients[0].secret=a,clients[0].dataClaim=north")
    succeeds(f"helm upgrade trial {CHART} --reuse-values --set server.settings.rounds=1000000")

    jobs = json.loads(succeeds("kubectl get jobs --output json"))["items"]
    assert len(jobs) == 2 and all(job["metadata"]["name"].endswith("-2") for job in jobs)
    pods = {job["spec"]["template"]["spec"]["containers"][0]["name"]: job["spec"]["template"]["spec"] for job in jobs}
    assert "--set=rounds=1000000" in pods["server"]["containers"][0]["args"]

    def admits(spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        return not call("kubectl create --dry-run=server --filename -", input=json.dumps(pod)).returncode

    assert admits(pods["server"]) and admits(pods["client"]) and not admits(pods["server"] | {"securityContext": {}})
    succeeds("helm uninstall trial")
    assert len(json.loads(succeeds("kubectl get pvc --output json"))["items"]) == 2


def test_the_charts_own_commands_train_with_its_user_and_a_read_only_root(containers, hedgerow):
    subprocess.run([sys.executable, ROOT / "examples/sites/make_tables.py"], check=True)
    hedgerow("schema clinic-1.csv:label=outlook --out schema.json")
    enroll(Path("credentials"), 3)
    clients = [
        {"secret": f"client-{n}", "dataClaim": f"clinic-{n}", "args": ["--data", "/site/rows.csv"]} for n in range(3)
    ]
    server = {"secret": "server", "schema": Path("schema.json").read_text(), "settings": {"rounds": 20}}
    Path("values.json").write_text(json.dumps({"server": server, "clients": clients}))
    objects = list(yaml.safe_load_all(succeeds(f"helm template {containers.name} {CHART} --values values.json")))
    shutil.copytree("credentials", "volumes")
    for n in range(3):
        Path(f"volumes/clinic-{n}").mkdir()
        shutil.copy(f"clinic-{n}.csv", f"volumes/clinic-{n}/rows.csv")
    Path("volumes/schema").mkdir()
    (schema,) = [each["data"]["schema.json"] for each in objects if each["kind"] == "ConfigMap"]
    Path("volumes/schema/schema.json").write_text(schema)

    def start(job):
        pod = job["spec"]["template"]["spec"]
        (container,), user, folders = pod["containers"], pod["securityContext"]["runAsUser"], {}
        for volume in pod["volumes"]:
            source = volume.get("secret", {}).get("secretName") or volume.get("persistentVolumeClaim", {}).get(
                "claimName", "schema" if "configMap" in volume else job["metadata"]["name"]
            )
            (folder := Path("volumes", source).resolve()).mkdir(exist_ok=True)
            succeeds(f"chown -R {user} {folder}")
            folders[volume["name"]] = folder
        mounts = [
            f"{folders[mount['name']]}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}"
            for mount in container["volumeMounts"]
        ]
        image = {"HOME": "/tmp", "USER": "test", "HEDGEROW_STATE": "/state", "PATH": f"{BIN}:/usr/bin:/bin"}
        started = containers.engine.containers.run(
            containers.image,
            container["args"],
            entrypoint=container["command"],
            name=f"{containers.name}-server" if container["name"] == "server" else None,
            network=containers.name,
            user=f"{user}:{user}",
            read_only=container["securityContext"]["readOnlyRootFilesystem"],
            cap_drop=container["securityContext"]["capabilities"]["drop"],
            environment=(image if containers.mounts else {}) | {one["name"]: one["value"] for one in container["env"]},
            volumes=[*containers.mounts, *mounts],
            detach=True,
        )
        containers.started.append(started)
        return started, container

    jobs = sorted(
        (each for each in objects if each["kind"] == "Job"), key=lambda job: "server" not in str(job["metadata"])
    )
    running, container = start(jobs[0])
    until(lambda: running.exec_run(container["livenessProbe"]["exec"]["command"]).exit_code == 0, 300)
    assert_exit_zero(*[start(job)[0] for job in jobs[1:]], running)
    assert summary(f"volumes/{containers.name}-server/run")["accuracy"] > 0.65
