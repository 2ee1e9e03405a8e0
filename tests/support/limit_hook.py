import json
import subprocess
from pathlib import Path

_SOURCE = Path(__file__).resolve().parents[2] / "hook/limit_hook.c"


def limit_hook(tmp_dir: Path, **macros: int | str) -> Path:
    """Compiles the hook into the directory. `macros` replace its CONNECT_MS, ANSWER_MS and PROC."""
    program = tmp_dir / "gpu-dra-limit-hook"
    defines = [f"-D{name}={json.dumps(value)}" for name, value in macros.items()]
    subprocess.run(
        ["gcc", "-Wall", "-Wextra", "-Werror", "-static", *defines, "-o", program, _SOURCE], check=True
    )
    return program
