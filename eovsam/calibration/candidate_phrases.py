"""Candidate phrases for each class, from a file, a built-in list or a language model."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eovsam.errors import InputError
from eovsam.structures.class_names import build_name_key, normalize_separators, normalize_whitespace
from eovsam.structures.vocabulary import Vocabulary
from eovsam.text.class_list_file import read_user_text
from eovsam.utils.progress import track_progress

if TYPE_CHECKING:
    import openai

BUILTIN_PHRASES_DIRECTORY = Path(__file__).parent / "phrases"
MAX_GENERATED_PHRASE_WORDS = 8
MAX_COMPLETION_TOKENS = 8192  # includes a reasoning model's hidden tokens
REQUEST_TIMEOUT_SECONDS = 120
LLM_PROMPT_TEMPLATE = """A segmentation dataset has these classes: {classes}.
{context}
Give up to {count} other short noun phrases for the class "{name}".
Use synonyms, spellings, plurals and attributes that fit its definition. Add no new object or scene.
Leave out any phrase that is broad enough to cover another of the classes.
Answer with a JSON list of strings alone."""
PhraseEntry = tuple[str, list[str]]  # a class name and its phrases


def _parse_line(line: str) -> PhraseEntry:
    """Parse `name, phrase, ...`; or a name, a tab, `:` or `->`, and phrases or a JSON list."""
    separator = next((pattern for pattern in ("\t", "->|:") if re.search(pattern, line)), "[,;|]")
    name, *remainder = re.split(separator, line, maxsplit=1)
    text = "".join(remainder).strip()
    phrases = json.loads(text) if text.startswith("[") else re.split(r"[,|;\t]", text)
    return name.strip(' "'), [str(phrase).strip(' "') for phrase in phrases]


def _read_phrase_file(path: Path) -> list[PhraseEntry]:
    try:
        text = normalize_separators(read_user_text(path))
        lines = (line.partition("#")[0].strip() for line in text.splitlines())
        return [_parse_line(line) for line in lines if line.strip(",;")]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read phrases from {path}: {error}") from error


def deduplicate_phrases(phrases: Iterable[str]) -> tuple[str, ...]:
    """Remove empty phrases, and those that repeat an earlier one apart from case and whitespace.

    Args:
        phrases: The phrases.

    Returns:
        The first occurrence of each, in order, with normalized whitespace.
    """
    first_by_key: dict[str, str] = {}
    for phrase in map(normalize_whitespace, phrases):
        first_by_key.setdefault(phrase.lower(), phrase)
    return tuple(phrase for phrase in first_by_key.values() if phrase)


def _extend_synonyms(
    vocabulary: Vocabulary, phrases_by_class: Iterable[Sequence[str]]
) -> Vocabulary:
    synonyms = tuple(
        deduplicate_phrases((*names, *phrases))
        for names, phrases in zip(vocabulary.synonyms, phrases_by_class, strict=True)
    )
    return replace(vocabulary, synonyms=synonyms)


def add_listed_phrases(vocabulary: Vocabulary, source: str) -> Vocabulary:
    """Add phrases from a built-in list or a file to each class's synonyms.

    Lines match classes by name, and lines with the same name match those classes in order. A file
    with exactly one line per class may use other names, in which case lines match by position.

    Args:
        vocabulary: The classes.
        source: `natural`, `aerial` or the path of a phrase file.

    Returns:
        A copy of `vocabulary` with the additional synonyms.

    Raises:
        InputError: If the file is unreadable or has a line that matches no class.
    """
    is_builtin = source in (path.stem for path in BUILTIN_PHRASES_DIRECTORY.iterdir())
    path = BUILTIN_PHRASES_DIRECTORY / f"{source}.txt" if is_builtin else Path(source)
    entries = _read_phrase_file(path)
    keys_by_class = [
        {build_name_key(label), build_name_key(names[0])}
        for label, names in zip(vocabulary.labels, vocabulary.synonyms, strict=True)
    ]
    if is_builtin:
        builtin_phrases = [
            [
                phrase
                for name, phrases in entries
                if build_name_key(name) in keys
                for phrase in phrases
            ]
            for keys in keys_by_class
        ]
        return _extend_synonyms(vocabulary, builtin_phrases)
    classes_by_entry = [
        [index for index, keys in enumerate(keys_by_class) if build_name_key(name) in keys]
        for name, _ in entries
    ]
    if not all(classes_by_entry):
        is_in_class_order = all(
            index in class_indices
            for index, class_indices in enumerate(classes_by_entry)
            if class_indices
        )
        if len(entries) != len(keys_by_class) or not is_in_class_order:
            unknown_name = entries[classes_by_entry.index([])][0]
            raise InputError(f"{source} has phrases for {unknown_name!r}, which is not a class.")
        classes_by_entry = [[index] for index in range(len(entries))]
    phrases_by_class: list[list[str]] = [[] for _ in keys_by_class]
    for (name, phrases), class_indices in zip(entries, classes_by_entry, strict=True):
        unassigned = (index for index in class_indices if not phrases_by_class[index])
        phrases_by_class[next(unassigned, class_indices[-1])] += [name, *phrases]
    return _extend_synonyms(vocabulary, phrases_by_class)


def _extract_phrases(completion: str) -> list[str]:
    """Return quoted strings or else list items, since small models do not always produce JSON."""
    completion = completion.rpartition("</think>")[2]
    quoted = [text for text, colon in re.findall(r'"([^"\n]+)"(\s*:)?', completion) if not colon]
    phrases = quoted or re.findall(r"^\s*(?:[-*]|\d+\.)\s+(.+)", completion, re.M)
    return [
        phrase.strip(" .,")
        for phrase in phrases
        if len(phrase.split()) <= MAX_GENERATED_PHRASE_WORDS
    ]


def _request_completion(
    client: openai.OpenAI, model: str, prompt: str, options: dict[str, Any]
) -> str:
    """Return the completion. Options that the model rejects are deleted from `options`."""
    import openai

    try:
        response = client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": prompt}], **options
        )
    except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
        rejected_option = next((option for option in options if option in error.message), None)
        if rejected_option is None:
            raise
        del options[rejected_option]
        return _request_completion(client, model, prompt, options)
    # The client does not validate responses: a field may be missing, and HTML arrives as a string.
    choices = getattr(response, "choices", None)
    if not choices:
        raise ValueError(f"the response has no choices: {str(response)[:300]}")
    message = choices[0].message
    completion = getattr(message, "content", None)
    if not isinstance(completion, str) or not completion.strip():
        cause = getattr(message, "refusal", None) or f"finish reason: {choices[0].finish_reason}"
        raise ValueError(f"the completion is empty ({cause}).")
    return completion


def add_generated_phrases(
    vocabulary: Vocabulary, url: str, model: str, context: str = "", count: int = 8
) -> Vocabulary:
    """Add phrases from a language model to each class's synonyms.

    The only user data sent are the class labels and `context`. The API key is `EOVSAM_LLM_KEY`.

    Args:
        vocabulary: The classes.
        url: The base URL of an OpenAI-compatible endpoint.
        model: The model name at that endpoint.
        context: A description of the dataset, for the prompt.
        count: The maximum number of new phrases per class.

    Returns:
        A copy of `vocabulary` with the additional synonyms.

    Raises:
        InputError: If `openai` is not installed, a request fails, or no class gets a new phrase.
    """
    try:
        import openai
    except ImportError as error:
        raise InputError(
            "CALIBRATION.LLM.URL requires the openai package: pip install openai"
        ) from error
    # Override the OPENAI_* key and account ids, which would otherwise be sent to any `url`.
    client = openai.OpenAI(
        base_url=url,
        api_key=os.environ.get("EOVSAM_LLM_KEY") or "none",
        timeout=REQUEST_TIMEOUT_SECONDS,
    )
    client.organization = client.project = None
    options = {"temperature": 0, "max_completion_tokens": MAX_COMPLETION_TOKENS}
    existing_keys = {build_name_key(name) for name in (*vocabulary.labels, *vocabulary.names)}
    phrases_by_class = []
    for name in track_progress(vocabulary.labels, "Generating phrases"):
        prompt = LLM_PROMPT_TEMPLATE.format(
            classes="; ".join(vocabulary.labels), context=context, count=count, name=name
        )
        try:
            completion = _request_completion(client, model, prompt, options)
        except (openai.OpenAIError, ValueError) as error:
            raise InputError(f"{url} returned no phrases for {name!r}: {error}") from error
        phrases = deduplicate_phrases(_extract_phrases(completion))
        new_phrases = [phrase for phrase in phrases if build_name_key(phrase) not in existing_keys]
        phrases_by_class.append(new_phrases[:count])
    if not any(phrases_by_class):
        raise InputError(
            f"{url} returned no new phrase for any class. Last completion: {completion[:300]}"
        )
    return _extend_synonyms(vocabulary, phrases_by_class)
