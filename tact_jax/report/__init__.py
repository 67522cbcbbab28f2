"""Tables, charts and the HTML page. No module here loads model weights."""
