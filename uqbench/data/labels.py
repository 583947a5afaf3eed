"""Normalizes and compares the names of classes, and infers which class is positive."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

MOST_CLASSES = 100
MAX_TYPO_FRACTION = 0.25
"""A label with over this fraction of a similar label's cases is a class, as "macrocytic" is beside "microcytic"."""
_MIN_TYPO_WORD_LENGTH = 5
_MAX_FRACTIONAL_GRADE_COUNT = 10
_MAX_INTEGER_CODE_COUNT = 20
_MAX_INDEX_TO_COUNT_RATIO = 1.2
"""Integers are class indices, with a few gaps, if their maximum is at most this multiple of their count."""
_TRAILING_PUNCTUATION = ".,;:"
_MARKUP = re.compile(r"</?[a-z]+>|&nbsp;|\*\*|\x1b\[[\d;]*m|\0")
_MISSING_VALUES = {"", "-", "--", "?", "??", "na", "n/a", "#n/a", "nan", "null", "unknown", "unk", "missing"}
_MISSING_VALUES |= {"not available", "not applicable", "unlabeled", "unlabelled", "<na>", "todo", "tbd", "pending"}
_MISSING_VALUES |= {"#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"}
_NEGATIONS = ("non", "not", "no", "un", "without", "free")
_NEGATIVE_WORDS = {
    "normal",
    "benign",
    "negative",
    "neg",
    "healthy",
    "control",
    "controls",
    "none",
    "false",
    "absent",
    "clear",
}
_NEGATIVE_WORDS |= {"nevus", "nevi", "naevus", "naevi", "nv", "unremarkable", "background", "low", "0", "-1"}
_POSITIVE_WORDS = {
    "abnormal",
    "malignant",
    "positive",
    "pos",
    "yes",
    "true",
    "present",
    "high",
    "sick",
    "disease",
    "diseased",
}
_NEGATABLE_WORDS = {
    "tumor",
    "tumour",
    "cancer",
    "infected",
    "affected",
    "finding",
    "findings",
    "covid",
    "demented",
    "healthy",
}


def is_missing(text: str) -> bool:
    """Return whether a cell denotes a missing value, as "", "N/A" and "unknown" do.

    text: the cell.
    """
    return text.strip().casefold() in _MISSING_VALUES


def is_no_finding_label(text: str) -> bool:
    """Return whether `text` denotes the absence of every finding, as "No Finding" and "normal" do."""
    return re.sub(r"[\W_]", "", text.casefold()) in ("nofinding", "nofindings", "none", "normal", "healthy")


def unify_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Map each of `texts` to the most frequent of its variants that differ in case or spacing, or as 1.0 and 1 do."""
    counts = collections.Counter(texts)
    normalized_texts = {text: normalize_text(text) for text in counts}
    spelling_by_key: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        spelling_by_key.setdefault(normalized_texts[text].casefold(), normalized_texts[text])
    return {text: spelling_by_key[normalized_texts[text].casefold()] for text in counts}


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC, with single spaces, an ASCII minus sign, and an integer such as "1.0" as "1"."""
    words = unicodedata.normalize("NFC", text).replace("\u2212", "-").split()
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(words))


def get_label_key(label: str) -> str:
    """Return a key that is equal for the spellings of one class or finding, such as `Lung_Tumor` and `lung tumour.`."""
    plain_text = normalize_text(_MARKUP.sub("", unicodedata.normalize("NFKC", label)))
    key = normalize_text(plain_text.strip("\"'").rstrip(_TRAILING_PUNCTUATION)).casefold()
    key = re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W_])|(?<=\d)[ _-]+(?=[^\W\d_])", "", key)
    if len(key) > 4:  # British spellings and plurals.
        key = re.sub(r"[ao](?=e)|(?<=o)u(?=r)|s$", "", key)
    return key or label


def unify_labels(labels: Iterable[str], known_names: Iterable[str] = ()) -> dict[str, str]:
    """Map each of `labels` to its spelling in `known_names`, or else to the most frequent label with the same key."""
    counts = collections.Counter(labels)
    exact_names = {normalize_text(name).casefold(): name for name in known_names}
    name_by_key = {get_label_key(name): name for name in exact_names.values()}
    for label in sorted(
        counts, key=lambda label: (label.endswith(tuple(_TRAILING_PUNCTUATION)), -counts[label], label)
    ):
        name_by_key.setdefault(get_label_key(label), normalize_text(label))
    return {
        label: exact_names.get(normalize_text(label).casefold()) or name_by_key[get_label_key(label)]
        for label in counts
    }


def is_typo(label: str, other: str) -> bool:
    """Return whether two labels differ by one inserted, replaced or transposed character inside a long word."""
    label_words, other_words = (
        re.sub(r"[ _-]+", " ", normalize_text(text).casefold()).split() for text in (label, other)
    )
    word_pairs = [pair for pair in zip(label_words, other_words, strict=False) if pair[0] != pair[1]]
    if len(label_words) != len(other_words) or len(word_pairs) != 1:
        return False
    shorter, longer = sorted(word_pairs[0], key=len)
    if len(longer) < _MIN_TYPO_WORD_LENGTH or longer == f"a{shorter}":  # As in "atypical".
        return False
    start = next((index for index, letter in enumerate(shorter) if letter != longer[index]), len(shorter))
    shorter_rest = shorter[start:]
    longer_rest = longer[start:]
    if re.match(r"[\d+]", longer_rest) or (re.fullmatch(r"[ivx]+|[a-e]", longer_rest) and len(shorter) == len(longer)):
        return False  # Numbered classes, as in "class1" and "class2", or "typea" and "typeb".
    if len(shorter) != len(longer):
        return longer_rest[1:] == shorter_rest and not re.search(r"(ii|iv|vi)$", longer)
    return longer_rest[1:] == shorter_rest[1:] or longer_rest[1::-1] + longer_rest[2:] == shorter_rest


def find_typo(counts: Mapping[str, int], known_names: Iterable[str] = ()) -> tuple[str, str] | None:
    """Return a rare label that is not in `known_names`, and a common one that it nearly equals.

    `counts` has each label's number of cases.
    """
    known_keys = set(map(get_label_key, known_names))
    labels = sorted(counts, key=counts.__getitem__)[: 2 * MOST_CLASSES]
    for label, other in itertools.combinations(labels, 2):
        is_rare = counts[label] <= MAX_TYPO_FRACTION * counts[other]
        if is_rare and is_typo(label, other) and get_label_key(label) not in known_keys:
            return label, other
    return None


def find_continuous_label(labels: Collection[str]) -> str | None:
    """Return an example from `labels` if they are a continuous quantity, or None if they may be classes."""
    try:
        numbers = {label: float(label.replace(",", ".")) for label in labels}
    except ValueError:
        return None
    non_integers = [label for label, number in numbers.items() if not number.is_integer()]
    if non_integers:
        longest = max(non_integers, key=len)
        # Multiples of 0.25, such as 2.5, may be grades.
        is_fine_grained = not (4 * numbers[longest]).is_integer() and len(numbers) > 2
        return longest if is_fine_grained or len(numbers) > _MAX_FRACTIONAL_GRADE_COUNT else None
    is_index = max(numbers.values(), default=0) <= _MAX_INDEX_TO_COUNT_RATIO * len(numbers)
    return max(numbers, key=numbers.__getitem__) if len(numbers) > _MAX_INTEGER_CODE_COUNT and not is_index else None


def _split_words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"\(\d+\)$", "", name))
    return re.findall(r"^-1$|[^\W\d_]+|\d+", spaced.casefold())


def score_class_polarity(name: str, other_names: Sequence[str] = ()) -> int:
    """Return 1 if the class `name` denotes disease, -1 if it denotes health or negates one of `other_names`, else 0."""
    words = _split_words(name)
    other_words = {word for other_name in other_names for word in _split_words(other_name)}
    negatable_words = _NEGATABLE_WORDS | _NEGATIVE_WORDS | _POSITIVE_WORDS | other_words
    for index, word in enumerate(words):
        negated_stems = [
            word.removeprefix(prefix)
            for prefix in _NEGATIONS
            if word.startswith(prefix) and word.removeprefix(prefix) in negatable_words
        ]
        if word in _NEGATIONS or negated_stems:
            negated_words = {*negated_stems, *words[index + 1 :]}
            return 1 if negated_words & {"healthy", "normal", "benign"} else -1
    if re.search(r"\w ?\(?[+-]\)?$", name):
        return 1 if name.rstrip(")").endswith("+") else -1
    return bool(_POSITIVE_WORDS & set(words)) - bool(_NEGATIVE_WORDS & set(words))


def named_positive(classes: Sequence[str]) -> str | None:
    """Return the class that the names mark as positive, as "covid" is beside "non-covid", or None if they mark none.

    classes: the names of the classes.
    """
    scores = [score_class_polarity(name, [other for other in classes if other != name]) for name in classes]
    return classes[scores.index(max(scores))] if scores.count(max(scores)) == 1 else None


def likely_positive(classes: Sequence[str]) -> str:
    """Return the result of `named_positive`, or else the last class in alphabetical order that is not named as healthy.

    classes: the names of the classes, in any order.
    """
    return named_positive(classes) or max(classes, key=lambda name: (score_class_polarity(name), name.casefold()))


def get_natural_sort_key(name: str) -> list[tuple[int, int | str]]:
    """Return a sort key that puts T2 before T10."""
    return [(0, int(part)) if part.isdecimal() else (1, part) for part in re.split(r"(\d+)", name.casefold())]
