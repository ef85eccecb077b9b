"""The noun taxonomy."""

import json

from eovsam.checkpoint.tensor_files import read_safetensors
from eovsam.text.encoder import BUNDLED_EMBEDDINGS_PATH
from eovsam.text.lexicon import (
    find_contrasting_nouns,
    find_head_noun_senses,
    find_noun_senses,
    list_nouns,
)


def test_taxonomy_is_acyclic_with_consistent_links():
    for noun in list_nouns():
        assert noun not in noun.list_ancestors()
        assert all(hyponym.hypernym is noun for hyponym in noun.hyponyms)


def test_every_noun_has_bundled_embedding():
    bundled_names = set(json.loads(read_safetensors(BUNDLED_EMBEDDINGS_PATH)[1]["names"]))
    assert {name for noun in list_nouns() for name in noun.names} <= bundled_names


def test_part_noun_has_sense_for_each_parent_object():
    parent_names = {
        parent.names[0]
        for noun in find_noun_senses("Wheels")
        for parent in noun.section.parent_objects
    }
    assert {"car", "bicycle", "airplane"} <= parent_names


def test_compound_name_has_senses_of_head_noun():
    assert find_head_noun_senses("denim jacket") == find_noun_senses("jacket")


def test_contrasting_nouns_exclude_related_nouns():
    def find_names(name, hypernym):
        nouns = find_contrasting_nouns(find_noun_senses(name)[0], find_noun_senses(hypernym))
        return {noun.names[0] for noun in nouns}

    assert find_names("girl", "person") == {"man", "boy", "baby"}  # `woman` is confusable
    assert find_names("puppy", "dog") == {"dog"}
    assert find_names("dog", "person") == set()
