"""Questions in ProsQA's style, against networkx."""

import json
import pickle
import re
from dataclasses import replace

import networkx as nx
import pandas as pd
import pytest

from helpers.studies.language import prosqa
from helpers.studies.language.prosqa import Question
from helpers.studies.language.replies import Reply

TEXT = "Tom is a cat. Tom is a pet. Max is a hen. Every cat is a pet. Is Tom a hen or pet?"


@pytest.fixture(scope="module")
def twins():
    return prosqa.sample(200, twins=True)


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


def candidates_can_swap(question, kind, fixed=None):
    """Whether an automorphism exchanges them, keeps people as people, and leaves `fixed` alone."""
    marked = []
    for one, other in (question.candidates, question.candidates[::-1]):
        graph = kind(question.rules)
        roles = {node: "person" if node.istitle() else "noun" for node in graph}
        nx.set_node_attributes(graph, roles | {one: "one", other: "other", fixed: "fixed"}, "role")
        marked.append(graph)
    return nx.vf2pp_is_isomorphic(*marked, node_label="role")


def test_only_direction_and_the_person_together_tell_twin_candidates_apart(twins):
    for question in twins:
        assert candidates_can_swap(question, nx.Graph, fixed=question.person)
        assert candidates_can_swap(question, nx.DiGraph)
        assert not candidates_can_swap(question, nx.DiGraph, fixed=question.person)


def test_plain_candidates_cannot_be_swapped():
    for question in prosqa.sample(12):
        assert not candidates_can_swap(question, nx.Graph, fixed=question.person)
        assert not candidates_can_swap(question, nx.DiGraph)


def test_twin_candidates_are_equally_far_from_others(twins):
    for question in twins:
        graph = nx.DiGraph(question.rules)
        others = {node for node in graph if node.istitle()} - {question.person}
        away = nx.multi_source_dijkstra_path_length(graph, others)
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
    typed = "\ufeff " + TEXT.replace(". ", ".\r\n").replace("a hen", "a\xa0 hen") + "\n"
    assert Question.parse(typed.replace("or pet", "or a pet")) == Question.parse(TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Every cat is", "All cats are", '"All cats are a pet." is not worded'),
        ("hen or pet?", "hen?", '"Is Tom a hen\\?" is not worded'),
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


@pytest.mark.parametrize(
    "text",
    [
        "tom is a cat. Every cat is a pet. max is a hen. Is tom a hen or pet?",
        "Tom is a Manx. Every Manx is a pet. Every Leghorn is a hen. Is Tom a hen or pet?",
        "Tom is an owl. Every owl is a pet. Max is an ant. Is Tom an ant or a pet?",
        "O'Neil is a sea-lion. Every sea-lion is a pet. Max is a hen. Is O'Neil a hen or pet?",
        "Tom is a cat. Tom is a cat. Every cat is a pet. Max is a hen. Is Tom a hen or pet?",
    ],
)
def test_the_text_is_kept_as_it_was_given(text, tmp_path):
    question = Question.parse(text)
    assert question.text == pickle.loads(pickle.dumps(question)).text == text
    prosqa.write(tmp_path / "one.json", question)
    (row,) = json.loads((tmp_path / "one.json").read_text())
    assert row["question"] == text and row["answer"] == f"{text.split()[0]} is a pet."
    assert len(row["steps"]) == 2 and " ".join(row["steps"]) in text


def test_a_changed_question_is_worded_anew():
    changed = replace(Question.parse(TEXT), candidates=("pet", "hen"))
    assert changed.text == TEXT.replace("hen or pet", "pet or hen")
    made = Question((("tom", "Manx"), ("Manx", "pet"), ("Max", "hen")), "tom", ("hen", "pet"))
    assert made.facts == "tom is a Manx. Every Manx is a pet. Max is a hen."


def test_an_iterator_is_written_as_a_list_is_and_a_text_is_refused(twins, tmp_path):
    prosqa.write(tmp_path / "list.json", twins[:4])
    prosqa.write(tmp_path / "iterator.json", iter(twins[:4]))
    assert (tmp_path / "iterator.json").read_text() == (tmp_path / "list.json").read_text()
    for texts in (TEXT, [TEXT], None):
        with pytest.raises(ValueError, match="list.json was not written.*Question.parse"):
            prosqa.write(tmp_path / "list.json", texts)
    assert prosqa.read(tmp_path / "list.json") == twins[:4]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_have_a_byte_order_mark(encoding, tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps([{"question": TEXT}]), encoding)
    assert prosqa.read(tmp_path / "saved.json") == [Question.parse(TEXT)]


@pytest.mark.parametrize("content", [b"", b'[{"question": "Tom is', b'[{"question": "Zo\xeb"}]'])
def test_a_cut_or_miscoded_file_is_refused_by_name(content, tmp_path):
    (tmp_path / "cut.json").write_bytes(content)
    with pytest.raises(ValueError, match="cut.json is cut short.*UTF-8.*again"):
        prosqa.read(tmp_path / "cut.json")


@pytest.mark.parametrize("lines", [1, 2])
def test_json_lines_are_refused_with_a_remedy_that_works(lines, tmp_path):
    old, new = tmp_path / "old.jsonl", tmp_path / "new.json"
    old.write_text(lines * (json.dumps({"question": TEXT}) + "\n"))
    with pytest.raises(ValueError, match="old.jsonl.*JSON Lines") as refusal:
        prosqa.read(old)
    exec(str(refusal.value).split(" with ")[-1][:-1], {"pandas": pd, "old": old, "new": new})
    assert prosqa.read(new) == lines * [Question.parse(TEXT)]


GOES_ON = (
    "Tom is a cat. Every cat is a pet. Every pet is an ally. Max is a hen. Is Tom a hen or pet?"
)
RIGHT = "Tom is a pet.", ["Tom", "cat", "pet"]


@pytest.mark.parametrize(
    ("answer", "proof", "fault"),
    [
        ("Tom is a pet.", "Tom pet", "no rule leads from Tom to pet"),
        ("Tom is a pet.", "cat pet", "does not begin at Tom"),
        ("Tom is a pet.", "", "does not begin at Tom"),
        ("Tom is a pet.", "Tom cat", "stops at cat.*not where the proof ends"),
        ("Tom is a pet.", "Tom cat pet ally", "past the candidate pet.*not where the proof ends"),
        ("Tom is a ally.", "Tom cat pet ally", "past the candidate pet.*the rules give pet"),
        ("Tom is a hen.", "Tom cat hen", "no rule leads from cat to hen.*the rules give pet"),
        ("Tom is a hen.", "Tom cat pet", "^the answer is hen, where the rules give pet"),
        ("Max is a pet.", "Tom cat pet", "no whole sentence about Tom"),
        ("Every Tom is a pet.", "Tom cat pet", "no whole sentence"),
        ("Tom is a pe", "Tom cat pet", "no whole sentence"),
        ("", "Tom cat pet", "without an answer"),
    ],
)
def test_a_wrong_reply_names_its_fault_and_is_left_as_written(answer, proof, fault):
    reply = Reply(answer, proof.split(), GOES_ON)
    assert re.search(fault, reply.fault) and f"(wrong: {reply.fault})" in str(reply)
    assert reply == (answer, proof.split())
    assert pickle.loads(pickle.dumps(reply)).fault == reply.fault


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("Every cat is a pet.", "Every dog is a pet.", "neither of hen and pet"),
        ("Max is a hen.", "Tom is a hen.", "both of hen and pet"),
        ("Is Tom", "Is Sam", "'Sam', which is in no rule"),
        ("Max is a hen.", "Wumpuses are zumpuses.", '"Wumpuses are zumpuses." is not worded'),
        ("Max is a hen.", "Max is a St. Bernard.", '"Max is a St. Bernard." is not worded'),
        ("Max is a hen.", "Tom is not a hen.", '"Tom is not a hen." is not worded'),
        ("hen or pet?", "pet, true or false?", '"Is Tom a pet, true or false?" is not worded'),
    ],
)
def test_no_reply_passes_if_its_question_cannot_be_checked(old, new, fault):
    reply = Reply(*RIGHT, GOES_ON.replace(old, new))
    assert fault in reply.fault and "wrong" in repr(reply)


def test_a_right_reply_is_a_plain_pair():
    saved = "\ufeff " + GOES_ON.replace(". ", ".\r\n").replace(" a ", "\xa0an  ").replace("?", " ?")
    for text in (GOES_ON, saved, TEXT, "Tom is a cat. Every cat is a cat. " + GOES_ON):
        answer, proof = reply = Reply(*RIGHT, text)
        assert reply.fault is None and (answer, proof) == (reply.answer, reply.proof) == RIGHT
        assert repr(reply) == "Reply(answer='Tom is a pet.', proof=['Tom', 'cat', 'pet'])"
    assert Reply("Tom is an pet.", RIGHT[1], GOES_ON).fault is None
