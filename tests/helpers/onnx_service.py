"""An exported model as a service calls it, which knows nothing but the model's own inputs."""

import numpy as np
import onnxruntime

import reweigh

TYPES = {"double": float, "string": object, "int64": np.int64, "bool": bool}


class Service:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.path, self.session = path, onnxruntime.InferenceSession(path, options)
        ports = [*self.session.get_inputs(), *self.session.get_overridable_initializers()]
        self.types = {port.name: TYPES[port.type[7:-1]] for port in ports}

    @classmethod
    def of(cls, policy, folder, **options):
        reweigh.export_policy(policy, folder / "policy.onnx", **options)
        return cls(folder / "policy.onnx")

    def __call__(self, columns, **others):
        """The actions, and their probabilities."""
        given = {name: cells for name, cells in {**columns, **others}.items() if name in self.types}
        feeds = {name: np.array(cells, self.types[name]) for name, cells in given.items()}
        for cells in feeds.values():
            if cells.dtype == object:
                cells[np.equal(cells, None) | (cells != cells)] = ""
        return self.session.run(["action", "probabilities"], feeds)
