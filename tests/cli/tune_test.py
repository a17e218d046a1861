"""kiln tune."""

import os

from program import ProgramTest


class TuneTest(ProgramTest):
    def test_results_are_merged_and_then_used(self) -> None:
        options = ("--threads", "1", "--seconds", "2", "-o", "tuning.txt")
        table = self.succeed("tune", "8x96x64", "--type", "q4_0,f32i8", *options).stdout
        self.assertRegex(table, r"8x96x64 q4_0 hot +\| +[1-9]")
        self.succeed("tune", "9x9x8-16-k3", "2x8x32x16", *options)
        entries = [
            line for line in (self.dir / "tuning.txt").read_text().splitlines() if "->" in line
        ]
        self.assertEqual(len(entries), 4)

        choice = next(line for line in entries if "w=q4_0" in line).split("-> ")[1].split("  #")[0]
        tuned = {**os.environ, "KILN_TUNING": "tuning.txt"}
        plan = self.succeed("dump", "8x96x64", "--type", "q4_0", "--threads", "1", env=tuned).stdout
        self.assertIn(f"Tuning: {choice}.", plan)

    def test_the_variable_may_name_the_file_before_it_exists_and_dump_then_shows_it(self) -> None:
        environment = os.environ | {"KILN_TUNING": "new.txt"}
        self.succeed("tune", "8x16x32", "--seconds=2", "-o", "new.txt", env=environment)
        choice = (self.dir / "new.txt").read_text().split("-> ")[1].split("  #")[0]
        self.assertIn(f"Tuning: {choice}.", self.succeed("dump", "8x16x32", env=environment).stdout)

    def test_says_when_the_time_is_too_short(self) -> None:
        self.assertIn(
            "needs more --seconds", self.succeed("tune", "512x512x1024", "--seconds", "0.01").stdout
        )

    def test_cases_without_settings_say_so_and_do_not_stop_the_others(self) -> None:
        fixed = ["9x9x32-32-k3g32", "28x28x32-32-k3f", "9x9x8-8-k2s2t", "1x64x64-h4"]
        table = self.succeed("tune", *fixed, "8x16x32", "--seconds=2").stdout
        for shape in fixed:
            self.assertRegex(table, rf"{shape} .*nothing to tune")
        self.assertRegex(table, r"8x16x32 f32 hot +\| +[1-9]")

    def test_refusals_come_before_the_search_and_change_nothing(self) -> None:
        self.write("notes.txt", b"\nmy notes\n")
        for message, *arguments in (
            ("notes.txt, line 2", "-o", "notes.txt"),
            ("Cannot write absent/tuning.txt", "-o", "absent/tuning.txt"),
            ("multiple of 32", "--type", "q4_0"),
        ):
            self.assertIn(
                message, self.refuse("tune", "512x512x513", "--seconds", "999", *arguments)
            )
        damaged = {**os.environ, "KILN_TUNING": "notes.txt"}
        self.assertIn("KILN_TUNING: notes.txt, line 2", self.refuse("info", env=damaged))
