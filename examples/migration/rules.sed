s/logging\.warn(/logging.warning(/
