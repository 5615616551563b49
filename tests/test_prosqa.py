"""Questions in ProsQA's style, against networkx."""

import json

import networkx as nx
import pytest

from helpers.studies.language import prosqa
from helpers.studies.language.prosqa import Question

TEXT = "Tom is a cat. Tom is a pet. Max is a hen. Every cat is a pet. Is Tom a hen or pet?"


@pytest.fixture(scope="module")
def twins():
    return prosqa.sample(12, twins=True)


def wrong(question):
    (noun,) = set(question.candidates) - {question.problem.goal}
    return noun


def test_the_person_reaches_one_of_two_leaves_in_three_to_six_steps(twins):
    for question in prosqa.sample(50) + twins:
        graph = nx.DiGraph(question.rules)
        assert nx.is_directed_acyclic_graph(graph) and len(graph) <= 28
        assert all(node.istitle() == (graph.in_degree(node) == 0) for node in graph)
        assert not any(graph.out_degree(noun) for noun in question.candidates)
        assert 3 <= nx.shortest_path_length(graph, question.person, question.problem.goal) <= 6
        assert not nx.has_path(graph, question.person, wrong(question))


def looks_alike_from_both_candidates(question):
    marked = [nx.DiGraph(question.rules), nx.DiGraph(question.rules)]
    for graph, noun in zip(marked, question.candidates, strict=True):
        graph.nodes[noun]["marked"] = True
    return nx.vf2pp_is_isomorphic(*marked, node_label="marked", default_label=False)


def test_twin_candidates_look_alike_and_plain_ones_do_not(twins):
    assert all(map(looks_alike_from_both_candidates, twins))
    assert not any(map(looks_alike_from_both_candidates, prosqa.sample(12)))


def test_twin_candidates_are_equally_far_from_others_and_from_the_person_either_way(twins):
    for question in twins:
        graph = nx.DiGraph(question.rules)
        others = {node for node in graph if node.istitle()} - {question.person}
        away = nx.multi_source_dijkstra_path_length(graph, others)
        assert away[question.problem.goal] == away[wrong(question)]
        away = nx.shortest_path_length(graph.to_undirected(), question.person)
        assert away[question.problem.goal] == away[wrong(question)]


def test_a_seed_gives_the_same_questions_and_a_file_gives_them_back(twins, tmp_path):
    assert prosqa.sample(2, twins=True) == twins[:2] != prosqa.sample(2, twins=True, seed=1)
    prosqa.write(tmp_path / "twins.json", twins)
    assert prosqa.read(tmp_path / "twins.json") == twins
    for row in json.loads((tmp_path / "twins.json").read_text()):
        assert all(step in row["question"] for step in row["steps"])
        assert row["answer"].split()[-1] == row["steps"][-1].split()[-1]


def test_any_chain_of_stated_rules_is_a_proof():
    question = Question.parse(TEXT)
    assert question.text == TEXT and question.answer == "Tom is a pet."
    assert question.is_proof(["Tom", "pet"]) and question.is_proof(["Tom", "cat", "pet"])
    for chain in ([], ["Tom", "cat"], ["cat", "pet"], ["Tom", "hen", "pet"], ["Max", "hen"]):
        assert not question.is_proof(chain)


def test_spaces_line_breaks_and_a_second_article_change_nothing():
    typed = " " + TEXT.replace(". ", ".\r\n").replace("a hen", "a\xa0 hen") + "\n"
    assert Question.parse(typed.replace("or pet", "or a pet")) == Question.parse(TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Every cat is", "All cats are", "not worded"),
        ("hen or pet?", "hen?", "not worded"),
        ("hen or pet", "cat or pet", "both"),
        ("Tom a hen or pet", "Max a cat or pet", "neither"),
        ("hen or", "hens or", "'hens', which is in no rule"),
    ],
)
def test_a_faulty_question_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        Question.parse(TEXT.replace(old, new))


@pytest.mark.parametrize("content", ['{"question": "?"}', "[1]", '[{"text": "?"}]'])
def test_another_kind_of_file_is_refused(content, tmp_path):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(ValueError, match="no ProsQA file"):
        prosqa.read(tmp_path / "other.json")
