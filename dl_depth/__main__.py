from dl_depth.cli.main import run

run()
