"""Chinese language understanding: masked pre-training and classification."""

import functools
from typing import Any

import torch

from luciola.datasets._catalog import CLUE_TASKS
from luciola.datasets._convert.clue import MAX_LENGTH, SPECIAL_TOKENS, VOCABULARY, load_tokenizer
from luciola.datasets._errors import check_choice
from luciola.datasets._records import note_in
from luciola.datasets.base import _locate, _RecordDataset

_MASKED_SHARE = 0.15
_IGNORED_LABEL = -100


class _Clue(_RecordDataset):
    """Records hold text, so that every task follows the one vocabulary in the folder."""

    def _open_texts(self, name: str, source: str, check_data: bool, miniset: bool, task: str | None = None) -> None:
        self._folder = _locate(name, miniset, source, data_name=task)
        self._open(self._folder, None, check_data, False)
        self._tokenizer = load_tokenizer(_locate(name, miniset, VOCABULARY))
        self.vocab_size = max(self._tokenizer.get_vocab().values()) + 1  # a token may be listed twice

    def _encode(self, texts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        ids = self._tokenizer.encode(*texts).ids
        return torch.tensor(ids + [0] * (MAX_LENGTH - len(ids))), torch.arange(MAX_LENGTH) >= len(ids)


class CLUEForCLS(_Clue):
    """(128 token ids, a mask that is true at padding, the label's position in `classes`)."""

    def __init__(self, dataset_name: str, split: str = "train", check_data: bool = True, miniset: bool = False) -> None:
        task = dataset_name.lower()
        check_choice("dataset_name", task, CLUE_TASKS)
        check_choice("split", split, ("train", "dev"))
        self.dataset_name, self.split = task, split
        self._open_texts("CLUEForCLS", f"{task}/{split}.ffr", check_data, miniset, task)
        self.classes = note_in(self._folder, "classes")

    def _sample(self, index: int, value: Any) -> Any:
        return *self._encode(value[0]), value[1]


class CLUEForMLM(_Clue):
    """(128 token ids, a mask that is true at padding, the hidden tokens with -100 elsewhere), masked anew each time."""

    def __init__(self, split: str = "train", check_data: bool = True, miniset: bool = False) -> None:
        check_choice("split", split, ("train",))
        self.split = split
        self._open_texts("CLUEForMLM", "corpus.ffr", check_data, miniset)

    @functools.cached_property
    def _ordinary_tokens(self) -> torch.Tensor:
        return torch.tensor(
            sorted(n for token, n in self._tokenizer.get_vocab().items() if token not in SPECIAL_TOKENS)
        )

    def _sample(self, index: int, value: Any) -> Any:
        ids, padding = self._encode([value])
        words = int((~padding).sum()) - 2
        chosen = 1 + torch.randperm(words)[: max(1, round(words * _MASKED_SHARE))]
        labels = torch.full_like(ids, _IGNORED_LABEL)
        labels[chosen] = ids[chosen]
        # As in BERT: 80% become [MASK], 10% another token, and 10% stay.
        luck = torch.rand(len(chosen))
        others = self._ordinary_tokens[torch.randint(len(self._ordinary_tokens), chosen.shape)]
        kept = torch.where(luck < 0.9, others, ids[chosen])
        ids[chosen] = torch.where(luck < 0.8, self._tokenizer.token_to_id("[MASK]"), kept)
        return ids, padding, labels
