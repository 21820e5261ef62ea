import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent

setup(
    name="vos-jax",
    version=re.findall(r'__version__ = "(.+)"', (ROOT / "vos_jax/__init__.py").read_text())[0],
    description="Semi-supervised video object segmentation in JAX, in fixed memory",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="Apache-2.0 AND CC-BY-3.0 AND CC-BY-NC-4.0",  # code, demo clip, refinement
    license_files=["LICENSE", "vos_jax/demo_clip/CREDITS", "vos_jax/networks/sam2/NOTICE"],
    # Not only the latest Python: Colab runs 3.13, and common GPU images 3.12.
    python_requires=">=3.12",
    packages=[
        *find_packages(include=["vos_jax*", "data_pipelines*"]),
        "vos_jax.configs",
        "vos_jax.demo_clip",
    ],
    package_dir={"vos_jax.configs": "configs"},
    package_data={
        "vos_jax.demo_clip": ["*"],
        "vos_jax.comparison": ["report.*"],
        "vos_jax.networks.sam2": ["*.safetensors"],
        "vos_jax.notebook.annotator": ["widget.*"],
    },
    entry_points={"console_scripts": ["vos-jax = vos_jax.cli:main"]},
    install_requires=[
        "anywidget>=0.11",
        "array-record>=0.10",
        "av>=19.2",
        "etils[epath]>=1.15",
        "flax>=0.12.13",
        "fsspec>=2027.1",
        "grain>=0.2.19",
        "huggingface-hub>=2.10",
        "jax>=0.12.2",
        "jinja2>=3.1.6",
        "matplotlib>=3.11.2",
        "ml-collections>=1.1",
        "numpy>=2.6",
        "opencv-python-headless>=5.1",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12.14",
        "pillow>=13.1",
        "protobuf>=6.31.1",  # tensorflow-metadata needs it, but declares a lower bound
        "pycocotools>=2.0.11",
        "safetensors>=0.8",
        "tensorboardX>=2.6.5",
        "tensorflow-datasets>=4.9.10",
        "tqdm>=4.70.2",
    ],
    extras_require={
        "browser": ["jupyterlab>=4.7.1", "playwright>=1.66.1"],  # for `pytest -m browser`
        "gcs": ["gcsfs>=2026.12"],  # for gs:// paths
        "pth": ["torch>=2.16"],  # to read the authors' checkpoints
        "parity": ["torch>=2.16", "transformers>=5.27.1"],  # for `pytest -m torch`
        "test": [
            "gcsfs>=2026.12",
            "ipykernel>=7.4",  # with nbclient, for the notebooks
            "mypy>=2.5",
            "nbclient>=0.11",
            "psutil>=7.2.2",  # for the benchmarks
            "pytest>=9.2",
            "pytest-xdist>=3.9",
            "pyyaml>=6.0.5",
            "ruff>=0.17.9",
            "scipy>=1.18.1",
        ],
    },
)
