"""Rebuilds a SentencePiece `tokenizer.model` as a `tokenizers` tokenizer, so that one encoder serves both formats."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from jaxserve.text import files
from jaxserve.text.pieces import SPACE_MARK


def read_sentencepiece(path: Path, config: dict[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    """Returns the tokenizer, and the model's own BOS, EOS and unknown tokens by name."""
    import sentencepiece
    from sentencepiece import sentencepiece_model_pb2 as schema

    data = files.read_bytes(path)
    try:
        processor = sentencepiece.SentencePieceProcessor()
        processor.LoadFromSerializedProto(data)
        proto = schema.ModelProto.FromString(data)  # type: ignore[attr-defined]
        whole = proto.HasField("normalizer_spec")  # it comes last, and a file cut between two fields still parses
    except Exception:  # the type differs between releases of both libraries
        whole = False
    if not whole:
        raise files.damaged(path, "it is not a whole SentencePiece model, and there is no tokenizer.json")

    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    own_ids = {"bos_token": processor.bos_id(), "eos_token": processor.eos_id(), "unk_token": processor.unk_id()}
    names = {name: proto.pieces[token_id].piece for name, token_id in own_ids.items() if token_id >= 0}
    model: models.Model
    if trainer.model_type == trainer.BPE:
        ids = {entry.piece: token_id for token_id, entry in enumerate(proto.pieces)}
        # SentencePiece stores no merges: any two pieces join if the result is a piece, the earliest piece first.
        splits = ((piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in splits if left in ids and right in ids]
        model = models.BPE(ids, merges, unk_token=names["unk_token"], fuse_unk=True, byte_fallback=True)
    elif trainer.model_type == trainer.UNIGRAM:
        scores = [(entry.piece, entry.score) for entry in proto.pieces]
        model = models.Unigram(scores, processor.unk_id(), trainer.byte_fallback)
    else:
        raise files.damaged(path, "only BPE and unigram SentencePiece models work")

    encoder = tokenizers.Tokenizer(model)
    steps: list[Any] = [normalizers.Precompiled(table)] if (table := normalizer.precompiled_charsmap) else []
    if normalizer.remove_extra_whitespaces:
        steps += [normalizers.Strip(), normalizers.Replace(tokenizers.Regex(" {2,}"), " ")]
    encoder.normalizer = normalizers.Sequence(steps)
    mark_spaces(encoder, config, normalizer.add_dummy_prefix)
    encoder.add_tokens(
        [
            tokenizers.AddedToken(entry.piece, normalized=False, special=entry.type == entry.CONTROL)
            for entry in proto.pieces
            if entry.type in (entry.CONTROL, entry.USER_DEFINED)
        ]
    )
    return encoder, names


def mark_spaces(encoder: tokenizers.Tokenizer, config: dict[str, Any], first_space: bool = True) -> None:
    """Spells spaces as SentencePiece does. A text gets one in front; with `legacy`, so does text after a special."""
    if config.get("add_prefix_space") is not None:
        first_space = config["add_prefix_space"]
    scheme = "never" if not first_space else "always" if config.get("legacy") else "first"
    encoder.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    encoder.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(first_space))])
