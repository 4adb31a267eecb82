-- Gives each run's cuttings, until it has read enough for one call. queries.py has the arguments.
local found, read = {}, 0
local function around(mark, text, from)
  local at = text:find(mark, from, true)
  local to = at and (text:find('","', at + 5, true) or -3) + 2
  return at and text:sub(at - 7, to) .. around(mark, text, at + 1) or ''
end
for i = 2, #KEYS do
  local run, n, key, cut = KEYS[i], 1, unpack(call('HMGET', KEYS[i], 'key', 'w:0'))
  while cut and #cut == 64 * n do n, cut = n + 1, cut .. (call('HGET', run, 'w:' .. n) or '') end
  local page = cut and {'0', {}} or call('HSCAN', run, '0', 'MATCH', ARGV[1], 'COUNT', ARGV[2])
  cut = cut or (key or '') .. '\n'
  for j = 2, #page[2], 2 do
    local text = page[2][j]
    cut, read = cut .. around(ARGV[3], text, 1) .. around(ARGV[4], text, 1), read + #text
  end
  found[i - 1], read = page[1] == '0' and cut, read + #cut
  if read > 5e5 then break end
end
return cjson.encode(found)
