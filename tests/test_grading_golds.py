from openrlhf_lapo.grading.golds import ungradable


def test_golds_that_no_box_can_match_are_found_at_each_place():
    golds = ["7", "1}{2", r"\frac{1}{2}", " ", "7" * 2001, r"\frac{1}{2", r"\{1\}", "1}{2"]
    assert ungradable(golds) == [1, 3, 4, 7]
