"""The web console. `main.js` starts it, and `sections.js` lists its views."""
