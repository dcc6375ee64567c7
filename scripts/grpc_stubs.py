"""Regenerates the gRPC stubs and the baseline of released fields, or with --check fails if either is out of date.

Stubs refuse a protobuf or grpcio older than their generator, so the generator is the oldest that pyproject.toml allows.
It is installed once into its own environment, .venv-protoc. A breaking change to the .proto fails in both modes.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROTO = Path("jaxserve/api/grpc/inference.proto")
KSERVE = Path("jaxserve/api/grpc/kserve/kserve.proto")
FLEET = Path("jaxserve/fleet/fleet.proto")
ASSISTANT = Path("jaxserve/assistant/assistant.proto")
GENERATOR = ("grpcio-tools==1.71.0", "grpcio==1.71.0", "protobuf==5.29.5")
ENVIRONMENT = ROOT / ".venv-protoc"


def generator_python() -> Path:
    python, stamp = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "installed.txt"
    if not (python.exists() and stamp.exists() and stamp.read_text().split() == list(GENERATOR)):
        subprocess.run([sys.executable, "-m", "venv", "--clear", ENVIRONMENT], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *GENERATOR], check=True
        )
        stamp.write_text("\n".join(GENERATOR))
    return python


def in_own_pool(stub: str) -> str:
    """tritonclient puts the same names in protobuf's default pool, and a process that imported both would fail."""
    default = "_descriptor_pool.Default()"
    if stub.count(default) != 1:
        sys.exit(f"the generator no longer writes {default} once; update {__file__}")
    return stub.replace(default, "_descriptor_pool.DescriptorPool()")


def generate(folder: Path) -> dict[Path, str]:
    """The text of each generated file, by its path in the repository."""
    from google.protobuf import descriptor_pb2
    from grpc_tools import protoc

    for proto, kinds in (
        (PROTO, ("python", "pyi", "grpc_python")),
        (KSERVE, ("python", "pyi")),
        (FLEET, ("python", "pyi")),
        (ASSISTANT, ("python", "pyi", "grpc_python")),
    ):
        outputs = [f"--{kind}_out={folder}" for kind in kinds]
        if protoc.main(["protoc", f"--proto_path={ROOT}", *outputs, str(ROOT / proto)]):
            sys.exit(f"{proto} does not compile")
    files = {path.relative_to(folder): path.read_text() for path in sorted(folder.rglob("*.py*"))}
    kserve = KSERVE.with_name("kserve_pb2.py")
    files[kserve] = in_own_pool(files[kserve])

    compatibility = runpy.run_path(str(ROOT / PROTO.with_name("compatibility.py")))
    for proto in (PROTO, FLEET, ASSISTANT):
        stub = runpy.run_path(str(folder / proto.with_name(f"{proto.stem}_pb2.py")))
        file = descriptor_pb2.FileDescriptorProto.FromString(stub["DESCRIPTOR"].serialized_pb)
        current, baseline = compatibility["facts"](file), proto.with_name(compatibility["BASELINE"].name)
        if broken := compatibility["breaks"](json.loads((ROOT / baseline).read_text()), current):
            sys.exit("\n  ".join([f"{proto} breaks existing callers; add new fields or RPCs instead:", *broken]))
        files[baseline] = json.dumps(current, indent=2) + "\n"
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    check = parser.parse_args().check
    if Path(sys.prefix).resolve() != ENVIRONMENT.resolve():
        python = generator_python()
        os.execv(python, [str(python), __file__, *sys.argv[1:]])
    with tempfile.TemporaryDirectory() as folder:
        files = generate(Path(folder))
    stale = [path for path, text in files.items() if not (ROOT / path).exists() or (ROOT / path).read_text() != text]
    if check and stale:
        sys.exit(f"out of date: {', '.join(map(str, stale))}; run `python scripts/grpc_stubs.py`")
    for path in stale:
        (ROOT / path).write_text(files[path])
        print(f"wrote {path}")


if __name__ == "__main__":
    main()
