"""The files that the checks of `doctor` read, and what is expected of a result."""

PCI = "0000:3b:00.0"
CONFIG, DROP_IN = "etc/containerd/config.toml", "etc/containerd/conf.d/a.toml"
IMPORTS = 'imports = ["conf.d/*.toml"]\n'


def expect(check, result, *words):
    text = " ".join((check.message, check.remedy, *check.details))
    assert (check.result, [word for word in words if word not in text]) == (result, []), text
    assert check.remedy or result not in ("fault", "warning")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def process(pid, *command):
    return {f"proc/{pid}/comm": command[0], f"proc/{pid}/cmdline": "\0".join(command) + "\0"}
