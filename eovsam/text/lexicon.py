"""The noun taxonomy in nouns.txt, with its hypernym (is-a) and part-of relations."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from eovsam.structures.class_names import normalize_class_name

NOUNS_PATH = Path(__file__).parent / "nouns.txt"


@dataclass(eq=False)
class Noun:
    """One sense of a noun. `door` has several: in a wall, of a car, of a cupboard.

    Attributes:
        names: Its synonyms.
        section: The section that defines it.
        is_thing: Whether it is a thing rather than stuff.
        hypernym: Its parent in the taxonomy, such as `animal` for `bird`.
        hyponyms: Its children in the taxonomy.
        confusable_nouns: Nouns that overlap with it or are hard to distinguish from it.
    """

    names: tuple[str, ...]
    section: NounSection = field(repr=False)
    is_thing: bool
    hypernym: Noun | None = field(default=None, repr=False)
    hyponyms: list[Noun] = field(default_factory=list, repr=False)
    confusable_nouns: list[Noun] = field(default_factory=list, repr=False)

    def list_ancestors(self) -> list[Noun]:
        """List the noun's transitive hypernyms.

        Returns:
            The hypernyms, nearest first.
        """
        return [self.hypernym, *self.hypernym.list_ancestors()] if self.hypernym else []

    def list_subtree(self) -> list[Noun]:
        """List the noun and its transitive hyponyms.

        Returns:
            The nouns in pre-order.
        """
        return [self, *(noun for hyponym in self.hyponyms for noun in hyponym.list_subtree())]


@dataclass(eq=False)
class NounSection:
    """Mutually exclusive nouns: all objects and stuff, or one partition of objects into parts.

    Attributes:
        parent_objects: The objects that these nouns are parts of; empty for objects and stuff.
        nouns: The nouns, by first name.
    """

    parent_objects: list[Noun] = field(default_factory=list)
    nouns: dict[str, Noun] = field(default_factory=dict)

    def _get_or_add_noun(self, entry: str, is_thing: bool) -> Noun:
        names = tuple(entry.strip().split("|"))
        return self.nouns.setdefault(names[0], Noun(names, self, is_thing))

    def add_line(self, line: str, is_thing: bool) -> None:
        """Add the nouns and relations of one line of nouns.txt.

        Args:
            line: `[hypernym:] noun, noun/confusable noun, ...`, with `|` between synonyms.
            is_thing: Whether new nouns are things.
        """
        hypernym_entry, _, members = line.rpartition(":")
        hypernym = self._get_or_add_noun(hypernym_entry, is_thing) if hypernym_entry else None
        for member in members.split(","):
            group = [self._get_or_add_noun(entry, is_thing) for entry in member.split("/")]
            for noun in group:
                noun.confusable_nouns += [other for other in group if other is not noun]
                if hypernym:
                    noun.hypernym = hypernym
                    hypernym.hyponyms.append(noun)


@cache
def load_noun_sections() -> list[NounSection]:
    """Parse nouns.txt.

    Returns:
        The section of objects and stuff, then the sections of parts. The result is cached.
    """
    sections, section_name = [NounSection()], ""
    for line in NOUNS_PATH.read_text("utf-8").splitlines():
        if heading := re.fullmatch(r"\[(\w+)(?: of (.+))?\]", line):
            section_name = heading[1]
            if heading[2]:
                parent_objects = [sections[0].nouns[name] for name in heading[2].split(", ")]
                sections.append(NounSection(parent_objects))
        elif line and not line.startswith("#"):
            sections[-1].add_line(line, section_name != "stuff")
    return sections


def list_nouns() -> list[Noun]:
    """List every noun sense.

    Returns:
        The nouns of all sections, in file order.
    """
    return [noun for section in load_noun_sections() for noun in section.nouns.values()]


@cache
def _build_name_index() -> dict[str, list[Noun]]:
    index = defaultdict(list)
    for noun in list_nouns():
        for key in dict.fromkeys(map(normalize_class_name, noun.names)):
            index[key].append(noun)
    return dict(index)


def find_noun_senses(name: str) -> list[Noun]:
    """Look up a name in the lexicon.

    Args:
        name: A name, in any case or number.

    Returns:
        Its senses in file order; empty if it is unknown.
    """
    return _build_name_index().get(normalize_class_name(name), [])


def find_head_noun_senses(name: str) -> list[Noun]:
    """Look up the longest suffix of a name that is in the lexicon: `jacket` for `denim jacket`.

    Args:
        name: A noun phrase, or several joined by `and`, which are looked up separately.

    Returns:
        The senses of each phrase's suffix; empty if none is known.
    """
    senses = []
    for words in (phrase.split() for phrase in name.lower().split(" and ")):
        suffix_senses = (find_noun_senses(" ".join(words[start:])) for start in range(len(words)))
        senses += next(filter(None, suffix_senses), [])
    return senses


def find_parent_objects(name: str) -> list[Noun]:
    """Look up the objects that a name, or its head noun, is a part of: `person` for `face`.

    Args:
        name: A noun phrase.

    Returns:
        The parent objects of all its senses; empty if it is not a known part.
    """
    senses = find_head_noun_senses(name)
    return list(dict.fromkeys(noun for sense in senses for noun in sense.section.parent_objects))


def find_contrasting_nouns(noun: Noun, hypernyms: Collection[Noun]) -> list[Noun]:
    """Find the negative classes that distinguish a noun from the rest of its hypernym.

    Args:
        noun: The noun, such as `woman`.
        hypernyms: Candidate hypernyms, such as `person`. The nearest ancestor among them is used.

    Returns:
        That ancestor's hyponyms, except the noun's subtree, ancestors and confusable nouns. If none
        remain, the ancestor itself, such as `dog` for `puppy`. Empty if there is no such ancestor.
    """
    for ancestor in noun.list_ancestors():
        if ancestor in hypernyms:
            related = {*noun.list_subtree(), *noun.list_ancestors(), *noun.confusable_nouns}
            unrelated = [other for other in ancestor.list_subtree() if other not in related]
            return unrelated or [ancestor]
    return []
