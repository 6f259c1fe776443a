"""Breaks a checkpoint on purpose."""

import hashlib
import json

from safetensors.torch import load_file, save_file


def edit_tensors(folder, edit):
    """`edit` changes each file's tensors in place. The index and the hashes follow, as a
    bad writer's would."""
    listed = {}
    for file in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        edit(tensors)
        save_file(tensors, file, {"format": "pt"})
        listed |= dict.fromkeys(tensors, file.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    path = folder / ".quantcal-model.json"
    lock = json.loads(path.read_text())
    for name in lock["hashes"].keys() - {"config.json"}:
        lock["hashes"][name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    path.write_text(json.dumps(lock))


def times_ten(name):
    return lambda tensors: name in tensors and tensors[name].mul_(10)


def without(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def renamed(old, new):
    def edit(tensors):
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)

    return edit
