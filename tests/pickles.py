"""What a pickle needs in order to load."""

import io
import pickle


def names_in(stored):
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Noting(io.BytesIO(stored)).load()
    return names
