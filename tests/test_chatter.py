import sys

from openrlhf_lapo.runs.chatter import chatter_to, own_stderr


def test_lines_between_runs_go_to_the_outer_log_and_a_progress_bar_to_the_terminal(tmp_path, capsys):
    with chatter_to(tmp_path / "series.log"):
        with chatter_to(tmp_path / "run.log"):
            print("starting")
            print("50%", file=own_stderr())
        print("a worker's last words", file=sys.stderr)
    assert (tmp_path / "run.log").read_text() == "starting\n"
    assert (tmp_path / "series.log").read_text() == "a worker's last words\n"
    assert capsys.readouterr() == ("", "50%\n")
