name: natural
column: null
