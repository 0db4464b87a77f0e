import unittest

import greeting


class Greeting(unittest.TestCase):
    def test_greet(self):
        assert greeting.greet("Ada") == "Hello, Ada."
