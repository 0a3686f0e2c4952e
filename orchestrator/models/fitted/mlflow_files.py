"""The files by which MLflow loads a classifier, here or in an environment that it builds."""

import base64
import hashlib
import io
import json
import platform
import zipfile
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import yaml

# All that serving imports. PyTorch and Ray are not among them.
LIBRARIES = (
    *("mlflow", "numpy", "onnxruntime", "pandas", "pillow", "pillow-heif"),
    *("filelock", "pydantic", "safetensors", "threadpoolctl"),
)
PACKAGES = ("datasets", "orchestrator")
INPUTS = {"image": "string"}
OUTPUTS = {"label": "string", "probability": "double", "known": "string", "familiarity": "double"}


def mlflow_files() -> dict[str, bytes]:
    """By name. MLflow's own writers would add seconds to every fit, as it is slow to import."""
    python, name = platform.python_version(), f"metatrail_serving-{version('metatrail')}"
    wheel = f"wheels/{name}-py3-none-any.whl"
    requirements = [*(f"{each}=={version(each)}" for each in LIBRARIES), wheel]
    flavour = {
        "loader_module": "metatrail.orchestrator.models.fitted.serving",
        "python_version": python,
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
    }
    documents = {
        "MLmodel": {
            "flavors": {"python_function": flavour},
            "mlflow_version": version("mlflow"),
            "signature": {"inputs": schema(INPUTS), "outputs": schema(OUTPUTS)},
        },
        "python_env.yaml": {
            "python": python,
            "build_dependencies": ["pip"],
            "dependencies": ["-r requirements.txt"],
        },
        "conda.yaml": {
            "name": "metatrail-classifier",
            "channels": ["conda-forge"],
            "dependencies": [f"python={python}", "pip", {"pip": requirements}],
        },
    }
    written = {file: yaml.safe_dump(content).encode() for file, content in documents.items()}
    return written | {
        "requirements.txt": "\n".join([*requirements, ""]).encode(),
        wheel: code(name),
    }


def schema(columns: dict[str, str]) -> str:
    return json.dumps([{"type": x, "name": name, "required": True} for name, x in columns.items()])


def code(name: str) -> bytes:
    """A wheel of our own source. By name alone, an index could give pip another's package."""
    contents = {}
    for package in PACKAGES:
        root = Path(str(files(f"metatrail.{package}")))
        for path in sorted(root.rglob("*.py")):
            contents[f"metatrail/{package}/{path.relative_to(root)}"] = path.read_bytes()
    info, (project, release) = f"{name}.dist-info", name.split("-")
    contents[f"{info}/METADATA"] = (
        f"Metadata-Version: 2.1\nName: {project}\nVersion: {release}\n".encode()
    )
    contents[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{file},sha256={digest(x)},{len(x)}\n" for file, x in contents.items()]
    contents[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for file, content in contents.items():
            archive.writestr(zipfile.ZipInfo(file), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
