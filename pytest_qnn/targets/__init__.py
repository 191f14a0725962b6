"""Places where a program runs: the HTP emulator, or devices reached through adb."""
