"""Rebuild the text embeddings that ship with `lite`: built-in vocabularies and the lexicon."""

import json

import torch

from eovsam.checkpoint.stored_model import load_model
from eovsam.checkpoint.tensor_files import write_safetensors
from eovsam.structures.vocabulary import list_builtin_vocabularies, load_builtin_vocabulary
from eovsam.text.encoder import BUNDLED_EMBEDDINGS_PATH, TextEncoder
from eovsam.text.lexicon import list_nouns
from eovsam.utils.progress import track_progress


def main() -> None:
    """Encode every name, and overwrite the packaged file."""
    encoder = TextEncoder(load_model("lite"), torch.device("cpu"), torch.float32)
    vocabularies = [load_builtin_vocabulary(name) for name in list_builtin_vocabularies()]
    vocabulary_names = {name.lower() for v in vocabularies for name in (*v.names, *v.labels)}
    names = sorted(vocabulary_names | {name for noun in list_nouns() for name in noun.names})
    encode = encoder.load_siglip()
    with torch.no_grad():
        starts = track_progress(range(0, len(names), 16), "Encoding")
        embeddings = torch.stack([x for i in starts for x in encode(names[i : i + 16])])
    metadata = {"encoder": encoder.siglip_id, "names": json.dumps(names)}
    write_safetensors(BUNDLED_EMBEDDINGS_PATH, {"rows": embeddings.half()}, metadata)


if __name__ == "__main__":
    main()
