"""Tests of the class list routes."""


def test_class_keeps_index_and_color_when_merged_or_restored(client):
    def get_classes():
        classes = client.get("/project").json()["classes"]
        return [(entry["name"], entry["colour"], entry["synonyms"]) for entry in classes]

    client.post("/classes", json={"text": "dog, sofa|couch, lamp"})
    deleted_entry = client.get("/project").json()["classes"][0]
    client.delete("/classes?name=dog")
    assert client.post("/classes", json={"text": "Sofa", "is_single_name": True}).json() == ["sofa"]
    assert get_classes() == [("sofa", 1, ["sofa", "couch"]), ("lamp", 2, ["lamp"])]
    client.put("/classes?index=0", json=deleted_entry)
    assert get_classes()[0] == ("dog", 0, ["dog"])


def test_request_with_other_project_id_returns_412(client):
    response = client.post("/classes", json={"text": "dog"}, headers={"X-Project": "another"})
    assert response.status_code == 412
