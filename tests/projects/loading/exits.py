raise SystemExit("set API_KEY")
